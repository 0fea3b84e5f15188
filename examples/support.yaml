# yaml-language-server: $schema=../src/declaim/programs/program.schema.json
#
#   declaim check examples/support.yaml
#   declaim run examples/support.yaml --message "I was charged twice for order 1042." --lm MODEL
format: declaim.program
version: 1
name: support
description: Route a customer's message and draft a reply.

types:
  Team: [billing, shipping, tech]

signatures:
  Triage:
    instruction: Route a support message to the team that can solve it.
    inputs:
      message: str
    outputs:
      team: Team
      urgency: {type: int, desc: 5 is the most urgent, ge: 1, le: 5}
  Mood:
    instruction: Judge how the customer feels.
    inputs:
      message: str
    outputs:
      mood: [calm, confused, angry]
  Reply:
    instruction: Write a short reply to the customer.
    inputs:
      message: str
      mood: str
    outputs:
      reply:
        type: str
        checks:
          brief: len(this) < 600

inputs:
  message: str

outputs:
  team: triage.team
  urgency: triage.urgency
  reply: [billing_reply.reply, other_reply.reply]  # whichever step ran

steps:
  # These two need only the program's input, so they run at the same time.
  triage:
    module: Predict
    signature: Triage
    demos:
      - message: My card was charged but the order failed.
        team: billing
        urgency: 4
      - message: Where is my parcel?
        team: shipping
        urgency: 2
      - message: The app closes when I log in.
        team: tech
        urgency: 3
  mood:
    module: Predict
    signature: Mood

  billing_reply:
    module: Predict
    signature: Reply
    when: {triage.team: billing}
    with: {mood: mood.mood}
    instruction: Write a short reply. Say that the billing team will check the charge, and promise no refund.
  other_reply:
    module: Predict
    signature: Reply
    when: {triage.team: [shipping, tech]}
    with: {mood: mood.mood}
