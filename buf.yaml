version: v2
modules:
  - path: protos
lint:
  use: [STANDARD, COMMENTS]
  # The folder is the Python package shoal.protos, so it cannot also be shoal/v1.
  except: [PACKAGE_DIRECTORY_MATCH]
breaking:
  use: [FILE]
