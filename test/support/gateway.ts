import { onTestFinished } from 'vitest'
import { CLI, Process, scratchFolder } from '../../harness/processes.js'
import { releasedVersion } from '../../harness/released.js'
import { initStore } from '../../harness/stores.js'
import { post, run, serve } from './http.js'

export const bearer = (token) => ({ authorization: `Bearer ${token}` })

/** Who got what: `run 1` for the first payment, `replay 1` for its replay, or else the status. */
export function summary({ status, replayed, text }) {
  return status === 201 ? `${replayed ? 'replay' : 'run'} ${text}` : status
}

/** An API that answers each payment with its number, and names the owner of a token at `/me`. */
export async function startApi(answer?) {
  const owners = { old: 'ana', new: 'ana', other: 'bob' }
  const payments = []
  const { url } = await serve((req, res) => {
    req.resume()
    if (req.url === '/me') {
      const id = owners[req.headers.authorization?.replace('Bearer ', '')]
      if (!id) return res.writeHead(401).end('{"error":"who?"}')
      return res.writeHead(200, { 'x-tenant': id }).end(JSON.stringify({ id, org: `org-${id}` }))
    }
    if (answer?.(req, res)) return
    res.writeHead(201).end(`${payments.push(req.headers)}`)
  })
  return { url, owners, payments }
}

/** Gateways on one store, of this version or of a released one. Flags are given as one line. */
export function fleetFor(upstream) {
  const store = `sqlite:${scratchFolder()}/keys.db`
  let made: Promise<unknown> | undefined
  const launch = async (cli, flags) => {
    const args = ['--upstream', upstream, '--store', store, '--port', '0', ...flags.split(' ')]
    const child = new Process(process.execPath, [cli, 'gateway', ...args])
    onTestFinished(() => child.kill())
    const url = await child.printed(/listening on (http:[^"]+)/)
    const send = (key, headers = bearer('old')) => post(`${url}/pay`, key, undefined, headers)
    return { url, process: child, send, pay: (key, headers?) => send(key, headers).then(summary) }
  }
  return {
    store,
    /** Rejects with the gateway's output if it refuses to start. */
    async start(flags) {
      made ??= initStore(store)
      await made
      return launch(CLI, flags)
    },
    async startReleased(flags, version?) {
      const cli = `${await releasedVersion(version)}/dist/cli/main.js`
      // The gateway of 0.1.0 made its own store.
      made ??= version ? run(process.execPath, [cli, 'store', 'init', '--store', store]) : Promise.resolve()
      await made
      return launch(cli, flags)
    },
  }
}
