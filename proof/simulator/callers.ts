import { type Asked, isFinal, type Job } from './auditor.js'
import type { Server } from './server.js'
import type { Manner, Service } from './services.js'
import { FAULTS_END, type Machine, type World } from './world.js'

/** Past the longest delay. */
export const STRAGGLERS_END = FAULTS_END + 17_000

const REFUSAL = /KEY_REUSED|another credential/

/** Several callers for each key, who retry across a network that delays and loses. */
export class Callers {
  readonly requests: Asked[] = []
  private readonly unanswered = new Map<number, Machine>()
  private readonly calling = new Map<string, Job>()
  private sent = 0
  private count = 0

  constructor(
    private readonly world: World,
    private readonly servers: readonly Server<Service>[],
  ) {
    const { random } = world
    for (const tenant of ['ana', 'ben']) {
      for (const key of ['k1', 'k2'].slice(0, random.between(1, 2))) {
        for (let copies = random.between(1, 3); copies > 0; copies--) void this.call({ tenant, key, amount: 100 })
        if (mayReuseKeys(world) && random.chance(0.2)) void this.call({ tenant, key, amount: 999 })
      }
    }
  }

  /** The callers who have no answer yet, and the requests that a living process has not answered. */
  get waiting(): string[] {
    const hanging = [...this.unanswered].filter(([, machine]) => !machine.dead)
    return [...this.calling.keys(), ...hanging.map(([id]) => `request ${id}`)]
  }

  /** What those callers want done. */
  get jobs(): Job[] {
    return [...this.calling.values()]
  }

  /** Retries until it has its answer, and sometimes after that. */
  async call(job: Job): Promise<void> {
    const { world } = this
    const { clock, random } = world
    const name = `caller${++this.count}`
    const manner = { credential: `${job.tenant}-${random.between(1, 2)}`, onlyStarts: random.chance(0.6) }
    this.calling.set(name, job)
    await clock.sleep(random.between(0, random.pick([10, 3000, 12_000])))
    for (let wanted = random.between(1, 3); wanted > 0; ) {
      const asked: Asked = { ...job, id: ++this.sent, sentAt: clock.now }
      this.requests.push(asked)
      world.count('requests')
      world.note(name, () => `sends request ${asked.id}: ${job.tenant}/${job.key}, amount ${job.amount}`)
      await this.send(asked, manner)
      if (asked.answer?.status === 202) break
      const refused = REFUSAL.test(asked.answer?.body ?? '')
      // A refusal says nothing of an earlier request that is still on its way, so the caller asks again after those.
      if (refused && clock.now < STRAGGLERS_END) await clock.sleep(random.pick([2000, STRAGGLERS_END - clock.now]))
      else if (isFinal(asked) || refused) wanted--
      await clock.sleep(random.between(0, isFinal(asked) ? 30 : 2500))
    }
    this.calling.delete(name)
  }

  private send(asked: Asked, manner: Manner): Promise<void> {
    const { world } = this
    const { clock, random } = world
    const { machine, service } = random.pick(this.servers).life
    const delay = (): number => (world.strikes('network') ? random.pick([1500, 6000, 1e9]) : random.between(1, 20))
    return new Promise((done) => {
      clock.after(random.pick([1000, 6000]), done)
      machine.wake(delay(), async () => {
        this.unanswered.set(asked.id, machine)
        const reply = await service.handle(asked, manner)
        this.unanswered.delete(asked.id)
        asked.answer = { ...reply, at: clock.now }
        const marks = `${reply.replayed ? ' (replay)' : ''}${reply.provisional ? ' (provisional)' : ''}`
        const gist = (): string => /IDEMPOTENCY_\w+/.exec(reply.body)?.[0] ?? reply.body
        world.note(machine.name, () => `answers request ${asked.id}: ${reply.status} ${gist()}${marks}`)
        clock.after(delay(), done)
      })
    })
  }
}

function mayReuseKeys({ change, work }: World): boolean {
  // Two starts that race under two names can both be acknowledged, and then only one of their inputs runs.
  if (change === 'namespace') return work !== 'defined'
  // Under another account or credential, another request is rightly another caller's.
  return change !== 'account header' && change !== 'credential' && change !== 'rollout'
}
