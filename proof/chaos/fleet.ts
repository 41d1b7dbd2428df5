import { dirname, join } from 'node:path'
import { type Dispatcher, Pool } from 'undici'
import { type Fate, type Link, startLink } from '../../harness/link.js'
import { freePort, Process, Server, until } from '../../harness/processes.js'
import { BUSY_FLAGS } from '../programs.js'

/** One payments process, behind a lossy link of its own. */
export interface Member {
  readonly server: Server
  readonly link: Link
  readonly pool: Pool
  /** It changes at each start. */
  readonly console: { url: string }
  takesRequests: boolean
  /** The requests that it has been sent, and has not answered. */
  underWay: number
  answered: number
}

const SIZE = 3
const TOKEN = 'a-token-for-the-crash-test'

/** Three payments processes, and a load balancer in front of them. */
export class Fleet {
  requests = 0

  private constructor(readonly members: readonly Member[]) {}

  static async start(program: string, env: Record<string, string>, fate: () => Fate): Promise<Fleet> {
    return new Fleet(await Promise.all(Array.from({ length: SIZE }, () => startMember(program, env, fate))))
  }

  /**
   * For the callers' client. It sends each attempt to the process that is least busy, so one that joins has its share
   * at once. The platform's own `fetch` would cost several times as much.
   */
  readonly fetch = async (url: string | URL | Request, init: RequestInit = {}): Promise<Response> => {
    const member = this.leastBusy()
    const { pathname, search } = new URL(`${url}`)
    this.requests++
    member.underWay++
    try {
      const { statusCode, headers, body } = await member.pool.request({
        path: pathname + search,
        method: init.method as Dispatcher.HttpMethod,
        headers: Object.fromEntries(init.headers as Headers),
        body: init.body as Uint8Array,
        signal: init.signal,
      })
      const response = new Response(await body.text(), { status: statusCode, headers: headers as HeadersInit })
      member.answered++
      return response
    } finally {
      member.underWay--
    }
  }

  /** Posts to the admin API of one of the processes. */
  async askConsole<Body>(action: string, body: object): Promise<{ status: number; body: Body }> {
    const response = await fetch(`${this.leastBusy().console.url}/api/${action}`, {
      method: 'POST',
      headers: { authorization: `Bearer ${TOKEN}`, 'content-type': 'application/json' },
      body: JSON.stringify(body),
      signal: AbortSignal.timeout(5000),
    })
    return { status: response.status, body: await response.json() }
  }

  /** What each process says of a key. */
  async showKey(tenant: string, key: string): Promise<string> {
    const init = { headers: { authorization: `Bearer ${TOKEN}` }, signal: AbortSignal.timeout(5000) }
    const show = async ({ console }: Member): Promise<string> =>
      (await fetch(`${console.url}/api/key?${new URLSearchParams({ tenant, key })}`, init)).text()
    const shown = await Promise.all(this.members.map((member) => show(member).catch(String)))
    return [...new Set(shown)].join('\n')
  }

  /** Node writes its compile cache only when a process ends in good order. With it, a restart costs a third less. */
  async fillCompileCache(): Promise<void> {
    const { server } = this.members[0] as Member
    await server.process.terminate()
    await startPatiently(server)
  }

  async close(): Promise<void> {
    for (const { link } of this.members) link.close()
    await Promise.all(this.members.map(({ pool }) => pool.destroy()))
  }

  private leastBusy(): Member {
    const up = this.members.filter(({ takesRequests }) => takesRequests)
    return up.reduce((best, other) => (other.underWay < best.underWay ? other : best))
  }
}

/** A process gives up its start if its store is slow or still recovering. A supervisor would then start it again. */
export async function startPatiently(server: Server): Promise<void> {
  await until('a payments process has started', () => server.start(), 120_000)
}

async function startMember(program: string, env: Record<string, string>, fate: () => Fate): Promise<Member> {
  const port = await freePort()
  const console = { url: '' }
  const server = new Server(`http://127.0.0.1:${port}`, port, async () => {
    const all = { DATABASE_URL: '', KEYS_URL: '', REDIS_URL: '', PORT: `${port}`, CONSOLE_PORT: '0', ...env }
    const started = new Process(process.execPath, [...BUSY_FLAGS, program], {
      env: { ...all, UNAVEZ_ADMIN_TOKEN: TOKEN, NODE_COMPILE_CACHE: join(dirname(program), 'compiled') },
    })
    console.url = await started.printed(/^Console +(http:[^\s]+?)\/(?=[#\s])/m)
    return started
  })
  await startPatiently(server)
  const link = await startLink(() => port, fate)
  return { server, link, pool: new Pool(link.url), console, takesRequests: true, underWay: 0, answered: 0 }
}
