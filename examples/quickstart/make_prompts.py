"""Writes train.jsonl and held_out.jsonl: model-written requests for six kinds of email or letter.

They are narrow on purpose, so that two CPU cores can train a drafter for them in minutes. The two files share the six
kinds, and no wording, recipient or subject.
"""

import itertools
import json
import random
from pathlib import Path
from typing import NamedTuple


class Kind(NamedTuple):
    wordings: str  # like the subjects, separated by semicolons
    subjects: str


TRAIN_RECIPIENTS = """my manager; my professor; a colleague; a client; my landlord; our supplier; my supervisor;
    a customer; the project leader; my mentor; a business partner; my teacher"""
TRAIN = [
    Kind(
        """Write an email to {who} to ask for {what}.; Write a short letter to {who} requesting {what}.;
        Compose a polite email to {who} asking for {what}.; Please write a formal email to {who} to request {what}.;
        Draft a letter in which I ask {who} for {what}.;
        Can you help me write an email to {who} to request {what}?""",
        """a day off on Friday; feedback on my report; a meeting next week; a deadline extension; a reference;
        a copy of the contract; an update on the project; help with a presentation; a price quote; more information;
        advice on my career; a new laptop; permission to work from home; a phone call; the latest figures;
        a second opinion; a signature; a refund; an appointment; a change of schedule""",
    ),
    Kind(
        """Write an email to {who} to say thank you for {what}.; Write a thank-you letter to {who} for {what}.;
        Compose an email thanking {who} for {what}.; Please write a short email to thank {who} for {what}.;
        Draft a letter to {who} to express my gratitude for {what}.;
        Can you help me write an email to thank {who} for {what}?""",
        """their support this year; the helpful feedback; a productive meeting; the quick response; the birthday gift;
        their hard work; the good advice; a wonderful dinner; their patience; the recommendation; the interview;
        their help with the move; the training session; their kind words; the introduction; their hospitality;
        the opportunity; a successful project; their time yesterday; the flowers""",
    ),
    Kind(
        """Write an email to {who} to apologize for {what}.; Write an apology letter to {who} for {what}.;
        Compose a polite email apologizing to {who} for {what}.; Please write a short apology to {who} for {what}.;
        Draft a letter in which I apologize to {who} for {what}.;
        Can you help me write an email to {who} to apologize for {what}?""",
        """a late delivery; missing the meeting; the delay; a mistake in the invoice; my slow reply; the confusion;
        cancelling our call; a missed deadline; the noise last night; sending the wrong file; arriving late;
        a misunderstanding; the damaged package; an error in my report; the short notice; a late payment;
        forgetting our appointment; the poor service; my absence on Monday; the technical problems""",
    ),
    Kind(
        """Write an email to {who} with an invitation to {what}.; Write a letter inviting {who} to {what}.;
        Compose a friendly email to invite {who} to {what}.; Please write a short email inviting {who} to {what}.;
        Draft a letter in which I invite {who} to {what}.;
        Can you help me write an email to invite {who} to {what}?""",
        """a team lunch; our annual conference; a product launch; my graduation; a workshop; the holiday party;
        a planning meeting; a charity run; my wedding; a webinar; a coffee next week; our open day; a book club;
        a retirement party; a job fair; a concert; the summer picnic; a panel discussion; a networking event;
        a business dinner""",
    ),
    Kind(
        """Write an email to {who} to follow up on {what}.; Write a follow-up letter to {who} about {what}.;
        Compose a polite email to {who} following up on {what}.; Please write a short email to {who} about {what}.;
        Draft a letter to {who} to ask about the status of {what}.;
        Can you help me write an email to {who} about {what}?""",
        """my application; our last conversation; the proposal; an unpaid invoice; my order; the budget;
        the marketing plan; my request; the new contract; the research paper; the repairs; the survey;
        the sales report; our agreement; the website design; the travel plans; my complaint; the exam results;
        the shipment; the software upgrade""",
    ),
    Kind(
        """Write a cover letter for a job as {what}.; Write a short letter to apply for a position as {what}.;
        Compose an email applying for work as {what}.; Please write a cover letter. I want to work as {what}.;
        Draft an application letter for a role as {what}.;
        Can you help me write a cover letter for a job as {what}?""",
        """a nurse; a chef; a teacher; a software engineer; an accountant; a graphic designer; a sales assistant;
        a data analyst; a receptionist; an electrician; a project manager; a journalist; a bus driver; a lawyer;
        a social worker; a cashier; a mechanic; a marketing manager; a web developer; a waiter; a dentist;
        an architect; a photographer; a security guard; a research assistant; a plumber; a bank teller; an editor;
        a fitness trainer; a flight attendant; a store manager; a civil engineer; a gardener; a lab technician;
        a recruiter; a tour guide; a baker; a financial advisor; a warehouse worker; a painter""",
    ),
]

HELD_OUT_RECIPIENTS = "my neighbor; our auditor; the school principal; my coach; the building owner; an investor"
HELD_OUT = [
    Kind(
        """Could you prepare an email that asks {who} for {what}?;
        I would like {what}. Create an email for {who}.""",
        """a parking space; a written estimate; access to the storage room; a list of recommended books;
        a lower monthly fee; a spare key; last month's receipts; a tour of the site""",
    ),
    Kind(
        """Could you prepare an email that thanks {who} for {what}?;
        I am grateful for {what}. Create an email for {who}.""",
        """a generous donation; watering my plants; the ride to the airport; lending me a ladder; the theater tickets;
        finding my wallet; a lovely postcard; organizing the fundraiser""",
    ),
    Kind(
        """Could you prepare an email that tells {who} I regret {what}?;
        I am sorry about {what}. Create an email for {who}.""",
        """the broken window; blocking the driveway; losing the paperwork; my rude remark; the double booking;
        spilling juice; leaving early; an incorrect address""",
    ),
    Kind(
        """Could you prepare an email that invites {who} to {what}?;
        We are hosting {what}. Create an invitation for {who}.""",
        """a barbecue; an art exhibition; a chess tournament; a housewarming; a wine tasting; a film screening;
        an awards ceremony; a science festival""",
    ),
    Kind(
        """Could you prepare an email that checks with {who} on {what}?;
        I have no news of {what}. Create an email for {who}.""",
        """the insurance claim; my membership renewal; the roof inspection; the tax return; a lost parcel;
        the grant decision; the waiting list; my deposit""",
    ),
    Kind(
        """Could you prepare a cover letter that presents me as {what}?;
        I hope to become {what}. Create my cover letter.""",
        "a pharmacist; a librarian; a translator; a carpenter; a veterinarian; a pilot; a paramedic; a florist",
    ),
]


def entries(text: str) -> list[str]:
    return [entry.strip() for entry in text.split(";")]


def prompts(kinds: list[Kind], recipients: str, count: int) -> list[str]:
    """`count` distinct prompts of each kind, which use its subjects equally often."""
    draw = random.Random(0)
    chosen = []
    for kind in kinds:
        subjects = entries(kind.subjects)
        for subject in subjects:
            pairs = itertools.product(entries(kind.wordings), entries(recipients))
            distinct = sorted({wording.format(who=who, what=subject) for wording, who in pairs})
            chosen += draw.sample(distinct, count // len(subjects))
    draw.shuffle(chosen)
    return chosen


def files() -> dict[str, str]:
    sets = {"train": prompts(TRAIN, TRAIN_RECIPIENTS, 200), "held_out": prompts(HELD_OUT, HELD_OUT_RECIPIENTS, 8)}
    return {f"{name}.jsonl": "".join(json.dumps({"prompt": each}) + "\n" for each in sets[name]) for name in sets}


if __name__ == "__main__":
    for name, text in files().items():
        Path(__file__).with_name(name).write_text(text)
