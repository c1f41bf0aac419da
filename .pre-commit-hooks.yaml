- id: archdsl-check
  name: archdsl check
  entry: archdsl check
  language: python
  files: \.arch$
- id: archdsl-fmt
  name: archdsl fmt
  entry: archdsl fmt
  language: python
  files: \.arch$
