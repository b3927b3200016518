name: exam
description: Any of 50 students (classes 0-49) passes as any of 10 instructors (50-59)
numbers: name_or_index
threats:
  - {sources: [0-49], targets: [50-59]}
