"""Query-by-example keyword detection.

After Vavrek, Pleva and Juhár, "Spoken web search using DTW and unsupervised SVM": DTW proposes
candidates, and a candidate is a hit if an SVM cannot separate it from the query.
"""
