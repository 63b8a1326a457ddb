"""What shows a rank's work to its operator: its history, traces, and how calls differ."""
