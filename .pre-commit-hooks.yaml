- id: archdsl-check
  name: archdsl check
  entry: archdsl check
  language: system
  files: \.arch$
- id: archdsl-fmt
  name: archdsl fmt
  entry: archdsl fmt
  language: system
  files: \.arch$
