# From Lin et al., NDSS 2024, in GTSRB's class numbers. They use an L-infinity radius of 8/255.
name: traffic_signs
description: A GTSRB speed sign (classes 0-8) is read as stop, no vehicles, no entry or a much lower limit
numbers: name_or_index
threats:
  - {sources: [0, 1], targets: [14, 15, 17]}
  - {sources: [2], targets: [0, 14, 15, 17]}
  - {sources: [3-6], targets: [0, 1, 14, 15, 17]}
  - {sources: [7], targets: [0-2, 14, 15, 17]}
  - {sources: [8], targets: [0-3, 14, 15, 17]}
