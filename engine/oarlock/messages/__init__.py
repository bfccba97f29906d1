"""The plain data that passes between the parts. Nothing from a socket is ever unpickled."""
