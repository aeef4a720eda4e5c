"""A task of your own: dialogym learn --model HuggingFaceTB/SmolLM2-135M-Instruct --env examples/trip.py:Trip"""

import dialogym

CITIES = ["Paris", "Rome", "Tokyo", "Cairo", "Lima", "Oslo", "Sydney", "Dublin", "Lisbon", "Seoul"]


class Trip(dialogym.Scenario):
    """A travel agent must ask where the customer wants to go, and name that city, and no other, in its last turn."""

    system = "You are a travel agent. Ask where the customer wants to go. Be brief."
    turns = 2

    def start(self, rng):
        self.city = rng.choice(CITIES)
        return f"I would like to book a trip of {rng.integers(2, 15)} days."

    def user(self, text):
        return f"To {self.city}, please." if "?" in text else "Go on."

    def score(self):
        return [city for city in CITIES if city in self.replies[-1]] == [self.city]
