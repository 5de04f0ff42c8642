"""The paper's whole study as one resumable run."""
