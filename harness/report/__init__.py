"""`tokenrig report`: one HTML page, and a CSV, on one run or several."""
