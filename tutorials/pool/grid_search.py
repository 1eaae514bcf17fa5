"""Run a scikit-learn grid search on the pool."""

import joblib
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

from curator_exec.pool import register_joblib

if __name__ == "__main__":
    register_joblib()
    search = GridSearchCV(SVC(), {"C": [0.1, 1, 10, 100], "gamma": [0.0001, 0.001, 0.01]})
    with joblib.parallel_config(backend="curator_exec"):
        search.fit(*load_digits(return_X_y=True))
    print(f"best of 60 fits: {search.best_params_}, with accuracy {search.best_score_:.4f}")
