"""What is a policy worth, if the logger learned as it went?"""
