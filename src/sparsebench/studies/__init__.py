"""Study files, run planning and cost estimation."""
