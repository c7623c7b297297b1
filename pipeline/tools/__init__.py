"""The commands that help to set a job up: `init`, `check`, `verify` and `profile`."""
