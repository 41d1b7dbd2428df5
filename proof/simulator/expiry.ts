/** In some runs, more than the retention passes while keys are open, and nobody is there to settle them. */
import type { KeyInfo, Keys } from '../../src/index.js'
import type { Job } from './auditor.js'
import type { Callers } from './callers.js'
import type { World } from './world.js'

export const PAST_RETENTION = 120 * 86_400_000

/**
 * Waits until no work runs, and only the callers of held keys still retry. Gives a job for each key that has ended.
 * Undefined if no such moment comes.
 */
export async function untilQuiet({ clock, change }: World, keys: Keys, callers: Callers): Promise<Job[] | undefined> {
  for (let tries = 0; tries < 20; tries++) {
    await clock.runUntil(clock.now + 1700)
    const stored = (await keys.list()).keys
    // A key with a contradiction does not expire either.
    const held = stored.filter(({ expiresAt }) => expiresAt === Infinity).map(jobOf)
    const isHeld = (job: Job): boolean => held.some((other) => isSameKey(job, other))
    // A key that is completed under one name and held under another may rightly run again, once the first has expired.
    // So may a completed key under another credential, past its retention, though a contradiction keeps its record.
    const mayRunAgain = (key: KeyInfo): boolean =>
      key.expiresAt < Infinity ? isHeld(jobOf(key)) : change === 'credential'
    const isBusy = (key: KeyInfo): boolean => key.state === 'running' || (key.state === 'completed' && mayRunAgain(key))
    if (stored.some(isBusy) || !callers.jobs.every(isHeld) || callers.waiting.length > callers.jobs.length) continue
    const jobs = callers.requests.map(({ tenant, key }) => ({ tenant, key, amount: 100 }))
    return jobs.filter((job, at) => !isHeld(job) && jobs.findIndex((other) => isSameKey(job, other)) === at)
  }
  return undefined
}

export function isSameKey(one: Job, other: Job): boolean {
  return one.tenant === other.tenant && one.key === other.key
}

/** A stored name starts with its caller's. */
function jobOf({ tenant, key }: KeyInfo): Job {
  return { tenant: tenant.replace(/\W.*/, ''), key, amount: 100 }
}
