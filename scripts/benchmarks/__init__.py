"""The parts of bench.py: suites name the cases, `timing` measures them, `tables` and `chart` show them."""
