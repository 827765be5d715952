-- The rules of the lab's site. A job's comment says which it meets.
function slurm_job_submit(job, partitions, uid)
  if job.comment == "cut" then
    slurm.log_user("your time limit was cut to 2 minutes")
    job.time_limit = 2
  elseif job.comment == "tasks" and job.ntasks_per_node == 1 then
    slurm.log_user("ask for one task for each GPU")
    return slurm.ERROR
  end
  return slurm.SUCCESS
end

function slurm_job_modify(job, record, partitions, uid)
  return slurm.SUCCESS
end
