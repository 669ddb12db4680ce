"""Records NumPy calls into a tree of traces, by one table of rules, and runs what is pending."""
