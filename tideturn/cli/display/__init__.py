"""What the commands show: tables for the terminal, the live view and the HTML report."""
