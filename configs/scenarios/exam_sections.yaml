name: exam_sections
description: The exam in five sections, in which a student passes only as one of their own two instructors
numbers: name_or_index
threats:
  - {sources: [0-9], targets: [50, 51]}
  - {sources: [10-19], targets: [52, 53]}
  - {sources: [20-29], targets: [54, 55]}
  - {sources: [30-39], targets: [56, 57]}
  - {sources: [40-49], targets: [58, 59]}
