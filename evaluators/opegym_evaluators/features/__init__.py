"""What is a policy worth, if observations are features or actions are continuous?"""
