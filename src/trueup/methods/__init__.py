"""The methods. Each says what to train on and by which loss; the loop does the rest."""
