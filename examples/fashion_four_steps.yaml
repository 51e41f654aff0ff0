# A fashion student with one step for each patch.
preset: fashion
student:
  schedule: [1, 1, 1, 1]
