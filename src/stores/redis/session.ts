import { messageOf } from '../../engine/events.js'
import { SERVER_TIMEOUT_MS } from '../kit/index.js'
import { isDisconnect, isErrorReply } from './client.js'
import { connect, hello, inTime, type Link, type Send, type Server, type Tls } from './link.js'

/**
 * `check` asks each server for its settings. `vouched` is your word for them, where CONFIG does not show them.
 * `accept-lost-keys` takes a server that can forget, and with it the risk of paying twice.
 */
export type Durability = 'check' | 'vouched' | 'accept-lost-keys'

const NEEDED = {
  appendonly: 'yes',
  appendfsync: 'always',
  'no-appendfsync-on-rewrite': 'no',
  'maxmemory-policy': 'noeviction',
}

/** One of a cluster's servers that cannot be reached does not stop the others from serving. */
const DOWN = Symbol('down')

/** Keeps a checked link: one that fails is replaced, and the new one is checked, since a restart can change settings. */
export class Session {
  private link: Promise<Link> | undefined
  private readonly retired = new Map<Link, NodeJS.Timeout>()
  private readonly checked = new WeakMap<Link, Set<string>>()
  /** The failure for which a link was given up, which says more to its other calls than that it was closed. */
  private readonly failures = new WeakMap<Link, unknown>()
  private urls: readonly string[]
  private closed = false

  constructor(
    private readonly url: string,
    private readonly durability: Durability,
    private readonly tls: Tls,
  ) {
    this.urls = [url]
  }

  command<Reply>(name: string, key: string, ...args: string[]): Promise<Reply> {
    return this.use((link) => link.to(key)([name, key, ...args]))
  }

  async use<T>(work: (link: Link) => Promise<T>): Promise<T> {
    if (this.closed) throw new Error('The store is closed')
    this.link ??= this.open()
    const opening = this.link
    let link: Link | undefined
    try {
      link = await opening
      const result = await inTime(work(link))
      // The driver follows a slot to a node that has joined or come back, and its word counts only once it is checked.
      if (link.cluster)
        await this.check(
          link,
          link.servers().filter(({ connected }) => connected),
        )
      return result
    } catch (error) {
      // Redis 6.2 puts a script's own words before the code.
      const serverIsFine =
        link && isErrorReply(error) && !/\b(READONLY|CLUSTERDOWN|MASTERDOWN|UNBLOCKED)\b/.test(error.message)
      if (!serverIsFine && this.link === opening) {
        this.link = undefined
        if (link) this.retire(link, error)
      }
      throw (isDisconnect(error) && link && this.failures.get(link)) || error
    }
  }

  async close(): Promise<void> {
    this.closed = true
    for (const [link, timer] of this.retired) {
      clearTimeout(timer)
      link.destroy()
    }
    await this.link?.then(
      (link) => link.destroy(),
      () => {},
    )
  }

  /** Calls to a cluster's healthy servers may still be under way on it. */
  private retire(link: Link, failure: unknown): void {
    this.failures.set(link, failure)
    const end = (): void => {
      this.retired.delete(link)
      link.destroy()
    }
    this.retired.set(link, setTimeout(end, link.cluster && this.retired.size < 4 ? SERVER_TIMEOUT_MS : 0))
  }

  private async open(): Promise<Link> {
    const link = await connect(this.urls, this.tls)
    // A replica may be promoted, so it is checked too.
    const servers = link.servers()
    await this.check(link, servers).catch((error) => {
      link.destroy()
      throw error
    })
    if (link.cluster) {
      this.urls = [this.url, ...servers.map(({ address }) => Object.assign(new URL(this.url), { host: address }).href)]
    }
    return link
  }

  private async check(link: Link, servers: readonly Server[]): Promise<void> {
    const checked = this.checked.get(link) ?? new Set()
    this.checked.set(link, checked)
    const checkOne = async ({ address, connected, send }: Server): Promise<void> => {
      const problem = await inTime(this.problemOf(send, link.cluster)).catch((error) =>
        connected ? Promise.reject(error) : DOWN,
      )
      if (typeof problem === 'string') throw new Error(`${address} ${problem}`)
      if (problem !== DOWN) checked.add(address)
    }
    await Promise.all(servers.filter(({ address }) => !checked.has(address)).map(checkOne))
  }

  private async problemOf(send: Send, cluster: boolean): Promise<string | undefined> {
    if (!cluster && (await hello(send)).role !== 'master') return 'is a replica: connect to the primary'
    if (this.durability === 'accept-lost-keys') return undefined
    const wrong: string[] = []
    let whyHidden: string | undefined
    for (const [name, needed] of Object.entries(NEEDED)) {
      try {
        const [, value] = await send<Buffer[]>(['CONFIG', 'GET', name])
        if (value === undefined) whyHidden = `CONFIG GET ${name} gives nothing`
        else if (`${value}` !== needed) wrong.push(`"${name} ${needed}" (it has ${value})`)
      } catch (error) {
        if (!isErrorReply(error) || /^(LOADING|BUSY)/.test(error.message)) throw error
        whyHidden = messageOf(error).slice(0, 60)
      }
    }
    if (wrong.length > 0) {
      return `can forget keys, and a forgotten key pays twice. Set ${wrong.join(', ')}, or take that risk with durability=accept-lost-keys`
    }
    if (whyHidden === undefined || this.durability === 'vouched') return undefined
    const all = Object.entries(NEEDED).map((setting) => setting.join(' '))
    return `will not show its settings (${whyHidden}). If it has ${all.join(', ')}, say so with durability=vouched`
  }
}
