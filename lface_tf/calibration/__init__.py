"""Score calibration and thresholds that need no demographic labels."""
