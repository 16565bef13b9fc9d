"""The report's page and the model card. People upload these, so no path, host or calibration text comes here."""
