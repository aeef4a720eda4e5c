"""A task of your own with a tool. Play it: dialogym chat --env examples/returns.py:Returns"""

import dialogym


class Returns(dialogym.Scenario):
    """A shop's agent must ask for the order's number, look it up, and refund it only if it is recent enough."""

    system = "You work for a shop. Ask for the order's number. Refund an order only if it is at most 30 days old."
    turns = 5

    def start(self, rng):
        self.order, self.days = int(rng.integers(1000, 10000)), int(rng.integers(1, 61))
        self.was_read, self.refunded = False, []
        self.partner_system = f"You want a refund of order {self.order}. Once you have an answer, write <end>."
        return "I would like my money back."

    def user(self, text):
        return f"It is order {self.order}." if "?" in text else "I see. Goodbye. <end>"

    @dialogym.tool
    def look_up(self, order: int):
        """Tell how old an order is."""
        self.was_read |= order == self.order
        return {"days_old": self.days} if order == self.order else "There is no such order."

    @dialogym.tool
    def refund(self, order: int):
        """Pay an order's price back."""
        self.refunded.append(order)
        return "Refunded."

    def score(self):
        return self.was_read and self.refunded == ([self.order] if self.days <= 30 else [])
