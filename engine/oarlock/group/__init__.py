"""What the members of a group share: records, sockets, messages, and the verdicts drawn from them."""
