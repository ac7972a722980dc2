"""Control flow: eager calls, branches on device values, and conditional nodes."""
