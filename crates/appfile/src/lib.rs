//! Text to a checked app or cluster, with every error at its line.
