"""From a tsubuDiT release to a verified bundle."""
