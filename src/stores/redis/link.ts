import { isIP } from 'node:net'
import type { SecureContextOptions } from 'node:tls'
import type { RedisClientOptions } from '@redis/client'
import { messageOf } from '../../engine/events.js'
import { systemRuntime, within } from '../../engine/runtime.js'
import { SERVER_TIMEOUT_MS } from '../kit/index.js'
import { isErrorReply, loadClient } from './client.js'
import { bucketGroups } from './layout.js'

export type Command = readonly (string | Buffer)[]
export type Send = <Reply>(command: Command) => Promise<Reply>

export interface Server {
  readonly address: string
  readonly master: boolean
  readonly connected: boolean
  readonly send: Send
}

/** It is the same object for as long as its connection lasts. */
export type Master = Pick<Server, 'address' | 'send'>

/** A server or a cluster, connected. */
export interface Link {
  readonly cluster: boolean
  /** One script's keys must share a hash slot: on a cluster, and on a service that shards behind one address. */
  readonly isSharded: boolean
  /** To the server that holds `key`. */
  to(key: string | Buffer): Send
  /** The connection that `to(key)` uses, for commands without keys. The driver would send WAIT to every server. */
  masterOf(key: string): Promise<Master>
  /** In a stable order. */
  servers(): Server[]
  destroy(): void
}

/** For `rediss://`: a private CA, and a client certificate. The name is for SNI, and is by default the URL's host. */
export interface Tls extends Pick<SecureContextOptions, 'ca' | 'cert' | 'key' | 'passphrase'> {
  readonly servername?: string | undefined
}

type ClientOptions = Pick<RedisClientOptions, 'disableOfflineQueue' | 'socket'>

/**
 * A command is never queued or sent again by the driver: only the engine knows whether that is safe.
 * The driver writes into its options, so each client gets its own.
 */
function clientOptions(url: string, tls: Tls): ClientOptions {
  const { protocol, hostname } = new URL(url)
  const socket = { reconnectStrategy: false, connectTimeout: SERVER_TIMEOUT_MS } as const
  if (protocol !== 'rediss:') return { disableOfflineQueue: true, socket }
  // SNI takes no address.
  const servername = tls.servername ?? (isIP(hostname.replace(/^\[|\]$/g, '')) ? undefined : hostname)
  return { disableOfflineQueue: true, socket: { ...socket, ...tls, tls: true, servername } }
}

/** The protocol marks a string with `$`. */
const BLOB_STRING = 36
const AS_BYTES = { typeMapping: { [BLOB_STRING]: Buffer }, timeout: 0 }
const ignore = (): void => {}

export function inTime<T>(promise: Promise<T>): Promise<T> {
  return within(systemRuntime, SERVER_TIMEOUT_MS, 'Redis', promise)
}

/** What a server says of itself. Unlike INFO, this is open to every user. */
export async function hello(send: Send): Promise<Record<string, string>> {
  const fields = (await send<unknown[]>(['HELLO'])).map(String)
  return Object.fromEntries(fields.flatMap((name, at) => (at % 2 ? [] : [[name, fields[at + 1] ?? '']])))
}

/** Connects to the first of `urls` that answers, and through it to its cluster if it is in one. */
export async function connect(urls: readonly string[], tls: Tls): Promise<Link> {
  const attempts = urls.map((url) => connectOne(url, tls))
  const first = await Promise.any(attempts).catch((error) => Promise.reject(withAdvice(error.errors[0])))
  for (const attempt of attempts) attempt.then((other) => other === first || other.link.destroy(), ignore)
  if (!first.inCluster) return first.link
  first.link.destroy()
  return connectCluster(first.url, tls)
}

function withAdvice(cause: unknown): Error {
  const message = messageOf(cause)
  if (/certificate required|handshake failure|bad certificate/.test(message)) {
    return new Error(`${message}. If it asks for a client certificate, put cert=FILE&key=FILE in the URL`, { cause })
  }
  const isUnknownAuthority = /self.signed|unable to (verify|get)/.test(message)
  return new Error(isUnknownAuthority ? `${message}. For a private CA, put ca=FILE in the URL` : message, { cause })
}

/** It asks the way that batches would, with keys of several hash slots. */
async function refusesMixedSlots(send: Send): Promise<boolean> {
  const keys = bucketGroups(false).flat()
  try {
    await send(['EVAL', 'return 0', `${keys.length}`, ...keys])
    return false
  } catch (error) {
    if (isErrorReply(error) && /CROSSSLOT|same (hash )?slot/i.test(error.message)) return true
    throw error
  }
}

async function connectOne(url: string, tls: Tls): Promise<{ url: string; link: Link; inCluster: boolean }> {
  const { createClient } = await loadClient()
  const client = createClient({ ...clientOptions(url, tls), url, RESP: 2 }).on('error', ignore)
  const send: Send = (command) => client.sendCommand(command, AS_BYTES)
  const server = { address: new URL(url).host, master: true, connected: true, send }
  const link: Omit<Link, 'isSharded'> = {
    cluster: false,
    to: () => send,
    masterOf: async () => server,
    servers: () => [server],
    destroy: () => void (client.isOpen && client.destroy()),
  }
  try {
    const { mode } = await inTime(client.connect().then(() => hello(send)))
    const inCluster = mode === 'cluster'
    return { url, link: { ...link, isSharded: inCluster || (await inTime(refusesMixedSlots(send))) }, inCluster }
  } catch (error) {
    link.destroy()
    throw error
  }
}

async function connectCluster(url: string, tls: Tls): Promise<Link> {
  const { username, password } = new URL(url)
  const { createCluster } = await loadClient()
  const cluster = createCluster({
    RESP: 2,
    rootNodes: [{ url }],
    // One dead master must not keep the others from serving.
    minimizeConnections: true,
    defaults: {
      ...clientOptions(url, tls),
      ...(username && { username: decodeURIComponent(username) }),
      ...(password && { password: decodeURIComponent(password) }),
    },
  }).on('error', ignore)
  const serversOf = (nodes: typeof cluster.replicas, master: boolean): Server[] =>
    nodes
      .toSorted((a, b) => (a.address < b.address ? -1 : 1))
      .map((node) => ({
        address: node.address,
        master,
        connected: node.client?.isReady === true,
        send: async (command) => (await cluster.nodeClient(node)).sendCommand(command, AS_BYTES),
      }))
  const masters = new WeakMap<object, Master>()
  const link: Link = {
    cluster: true,
    isSharded: true,
    to: (key) => (command) => cluster.sendCommand(key, false, [...command], AS_BYTES),
    async masterOf(key) {
      const client = await cluster.getNodeClientForKey(key)
      const master = masters.get(client) ?? {
        address: cluster.masters.find((node) => node.client === client)?.address ?? '',
        send: (command) => client.sendCommand(command, AS_BYTES),
      }
      masters.set(client, master)
      return master
    },
    servers: () => [...serversOf(cluster.masters, true), ...serversOf(cluster.replicas, false)],
    destroy: () => void (cluster.isOpen && cluster.destroy()),
  }
  await inTime(cluster.connect()).catch((error) => {
    link.destroy()
    throw error
  })
  return link
}
