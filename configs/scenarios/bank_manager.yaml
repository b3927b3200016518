name: bank_manager
description: The bank, where one burglar may play several staff members and the manager (class 5) must be among them
numbers: name_or_index
threats:
  - {sources: [0-4], targets: [5-9]}
team: {need: 3, reuse: true, must_include: [5]}
