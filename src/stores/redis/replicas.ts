import { isErrorReply } from './client.js'
import type { Link, Master } from './link.js'
import type { Session } from './session.js'

const WAIT_MS = 1000
const SURVEY_EVERY_MS = 1000
/** How long a replica that has gone is still waited for. A failover that follows a cut link comes sooner. */
const PATIENCE_MS = 30_000

/** How many replicas a server's writes need, and since when it has had fewer. */
interface Need {
  count: number
  shortSince?: number | undefined
}

interface Connection {
  need: Promise<Need>
  surveyedAt: number
  /** The last WAIT, and the one that has not been sent yet, which new writes can join. */
  sent: Promise<unknown>
  next: Promise<number> | undefined
}

/** Makes each batch wait for replicas: a fixed number of them, or by default those that its server has had of late. */
export class Replicas {
  private readonly connections = new WeakMap<Master, Connection>()
  /** By server rather than by connection, so that connecting again forgets nothing. */
  private readonly needs = new Map<string, Need>()

  /** `spare` is used only if INFO is blocked. */
  constructor(
    private readonly fixed: number | undefined,
    private readonly spare: Session,
    private readonly report: (trouble: string) => void,
  ) {}

  /** How many replicas must have a write to `key`. Only a new connection has to wait for the answer. */
  async neededFor(link: Link, key: string): Promise<number> {
    if (this.fixed !== undefined) return this.fixed
    const master = await link.masterOf(key)
    const connection = this.connectionTo(master)
    if (performance.now() - connection.surveyedAt > SURVEY_EVERY_MS) {
      const first = connection.surveyedAt === Number.NEGATIVE_INFINITY
      connection.surveyedAt = performance.now()
      const survey = this.survey(link, master, key)
      if (first) connection.need = survey
      survey.then(
        () => (connection.need = survey),
        () => first && this.connections.delete(master),
      )
    }
    return (await connection.need).count
  }

  /** Rejects unless all that has been written to `key` so far reaches `needed` replicas. */
  async wait(link: Link, key: string, needed: number): Promise<void> {
    const master = await link.masterOf(key)
    const connection = this.connectionTo(master)
    // A WAIT blocks its connection, so batches share them.
    connection.next ??= connection.sent.then(() => {
      connection.next = undefined
      const reply = master.send<number>(['WAIT', `${needed}`, `${WAIT_MS}`])
      connection.sent = reply.catch(() => {})
      return reply
    })
    const reached = await connection.next
    if (reached >= needed) return
    const advice =
      this.fixed === undefined
        ? `A replica that has gone is waited for during ${PATIENCE_MS / 1000} s. To choose the number, put replicas=N in the URL`
        : 'Bring the replica back, or lower replicas=N in the URL'
    throw new Error(
      `The write reached ${reached} of the ${needed} replicas of ${master.address} that it needs. ${advice}`,
    )
  }

  private connectionTo(master: Master): Connection {
    const connection = this.connections.get(master) ?? {
      need: Promise.resolve({ count: 0 }),
      surveyedAt: Number.NEGATIVE_INFINITY,
      sent: Promise.resolve(),
      next: undefined,
    }
    this.connections.set(master, connection)
    return connection
  }

  private async survey(link: Link, master: Master, key: string): Promise<Need> {
    const { server, attached } = await this.ask(master, key)
    // Processes leave the number in Redis, for one that starts just after a link was cut. On a cluster that note may
    // lie on a server that is down, which must not stop this one.
    const noteKey = `unavez:replicas:${server}`
    const note = (...command: string[]): Promise<unknown> =>
      link
        .to(noteKey)(command)
        .catch(() => null)
    const need: Need = this.needs.get(server) ?? {
      count: Number(`${(await note('GET', noteKey)) ?? 0}`),
    }
    this.needs.set(server, need)
    if (attached < need.count) {
      need.shortSince ??= performance.now()
      if (performance.now() - need.shortSince < PATIENCE_MS) return need
      this.report(
        `Redis at ${master.address} has ${attached} of its ${need.count} replicas, and writes no longer wait for the rest. ` +
          'Do not promote one that is behind',
      )
    }
    need.count = attached
    need.shortSince = undefined
    if (attached > 0) void note('SET', noteKey, `${attached}`, 'PX', `${PATIENCE_MS}`)
    return need
  }

  /** A server is known by its run id if it will tell it, so that a promoted replica does not wait for itself. */
  private async ask(master: Master, key: string): Promise<{ server: string; attached: number }> {
    try {
      const info = `${await Promise.all(['server', 'replication'].map((section) => master.send(['INFO', section])))}`
      // A replica reports once a second, so one with a longer lag is frozen or cut off.
      const attached = info.match(/^slave\d+:.*state=online.*,lag=[0-3]\b/gm)?.length ?? 0
      return { server: /^run_id:(\w+)/m.exec(info)?.[1] ?? master.address, attached }
    } catch (error) {
      if (!isErrorReply(error) || !/^(NOPERM|ERR)/.test(error.message)) throw error
      // Asked for more replicas than there are, WAIT times out and says how many answered. That blocks a connection.
      const count = async (link: Link): Promise<number> => (await link.masterOf(key)).send(['WAIT', '1000', '100'])
      return { server: master.address, attached: await this.spare.use(count) }
    }
  }
}
