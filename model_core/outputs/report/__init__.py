"""Reports for clinicians: one content model, rendered as a PDF, as plain text and as the summary image."""
