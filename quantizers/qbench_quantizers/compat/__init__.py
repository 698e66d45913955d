"""Every patch and private name of another library. tests/compat fails when one changes upstream."""
