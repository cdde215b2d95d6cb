"""`Muon`: which matrices it takes, how the ranks share them, and their orthogonalisation."""
