name: digits
description: A forger raises the amount on a cheque, so that a low digit (0-4) is read as a high one (7-9)
numbers: name_or_index
threats:
  - {sources: [0-4], targets: [7-9]}
