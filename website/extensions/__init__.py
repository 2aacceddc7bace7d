"""What this site adds to Sphinx. conf.py loads each of these modules."""
