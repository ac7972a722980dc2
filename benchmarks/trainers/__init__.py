"""Other libraries' training and sampling loops, plainly and with one line added."""
