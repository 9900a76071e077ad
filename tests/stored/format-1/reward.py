def first_id(completion_ids):
    return [ids[0] for ids in completion_ids]
