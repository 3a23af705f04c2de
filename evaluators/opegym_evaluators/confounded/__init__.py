"""What is a policy worth, if the logger saw a state that the log omits?"""
