"""Times every command and reader beside a peer or a limit, and prints the worst ratios first."""
