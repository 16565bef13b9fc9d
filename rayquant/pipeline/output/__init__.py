"""An output's folder: which files there are rayquant's, what they must hold, and how they get there."""
