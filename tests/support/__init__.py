"""What the suites share: `data` makes inputs, `model` gives the right answers, `kinds` checks them, `jobs` launches."""
