version: "2"

run:
  allow-serial-runners: true

linters:
  default: standard
  enable:
    - bodyclose
    - errorlint
    - misspell
    - unconvert
  settings:
    errcheck:
      exclude-functions:
        - fmt.Fprint
        - fmt.Fprintf
        - fmt.Fprintln
  exclusions:
    rules:
      # A deferred Close only releases. Code that writes checks Close or Sync itself.
      - linters: [errcheck]
        source: '^\s*defer .*\.Close(Now)?\(.*\)'
      # It cannot follow a reply through the tests' must.
      - linters: [bodyclose]
        path: _test\.go

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
