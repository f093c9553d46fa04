name: Bug report
description: An error, a wrong result or a poor enhancement
body:
  - type: textarea
    id: problem
    attributes:
      label: What happened, and what did you expect?
      description: Before you attach a photo, check that it has no GPS position that you would not publish.
    validations:
      required: true
  - type: textarea
    id: command
    attributes:
      label: The command or code, any option file, and the output
      render: shell
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: The output of adllie --version and adllie doctor
      description: For a problem on a GPU, add the output of `adllie doctor --gpu`.
      render: text
    validations:
      required: true
