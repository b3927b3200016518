# Classes from 10 up are bystanders: passing as one of them wins nothing.
name: bank
description: Five burglars (classes 0-4) pass as three different staff members (5-9) at once, one each
numbers: name_or_index
threats:
  - {sources: [0-4], targets: [5-9]}
team: {need: 3}
