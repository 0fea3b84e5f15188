"""Fine-tune a small student on the runs of a teacher that a metric accepts."""

import dspy
from shared_setup import configure_lm, create_student_lm, write_result

teacher = dspy.Predict("question -> answer")
teacher.set_lm(configure_lm(dspy))
student_lm = create_student_lm(dspy)
student = dspy.Predict("question -> answer")
student.set_lm(student_lm)

rows = [dspy.Example(question=f"Where is fjord {index}?").with_inputs("question") for index in range(8)]


def mentions_norway(example, prediction, trace=None):
    return "Norway" in prediction.answer


dspy.settings.experimental = True
train_kwargs = {"max_steps": 30, "learning_rate": 1e-2, "use_peft": False, "save_strategy": "no"}
optimizer = dspy.BootstrapFinetune(metric=mentions_norway, train_kwargs=train_kwargs, num_threads=2)
tuned = optimizer.compile(student, teacher=teacher, trainset=rows)
write_result(answer=tuned(question="Where is fjord 9?").answer, has_new_model=tuned.lm.model != student_lm.model)
