import { readFileSync } from 'node:fs'
import { toLimit } from '../../engine/options.js'
import type { OpenOptions } from '../kit/index.js'
import type { Tls } from './link.js'
import type { Durability } from './session.js'

/** `durability` and `replicas` can also be parameters of the URL, and so can `ca`, `cert` and `key`, as files. */
export interface RedisOptions extends OpenOptions {
  /** Default `check`. */
  readonly durability?: Durability | undefined
  /** How many replicas must have a write before it counts (WAIT). Default: those that are attached. */
  readonly replicas?: number | undefined
  readonly tls?: Tls | undefined
}

interface Settings {
  readonly address: string
  readonly durability: Durability
  readonly replicas: number | undefined
  readonly tls: Tls
}

export function settingsOf(url: string, options: RedisOptions): Settings {
  if (!URL.canParse(url)) throw new TypeError('The Redis URL is malformed: write redis://user:password@host:6379')
  const address = new URL(url)
  const {
    durability = options.durability ?? 'check',
    replicas = options.replicas,
    ca,
    cert,
    key,
    ...others
  } = Object.fromEntries(address.searchParams)
  const [other] = Object.keys(others)
  if (other)
    throw new RangeError(
      `The Redis URL has the parameter ${other}: it takes only durability, replicas, ca, cert and key`,
    )
  if (durability !== 'check' && durability !== 'vouched' && durability !== 'accept-lost-keys') {
    throw new RangeError(`durability is ${durability}: write check, vouched or accept-lost-keys`)
  }
  // A blank must not pass for 0, which would turn the wait off.
  const count =
    replicas === undefined
      ? undefined
      : toLimit('replicas', `${replicas}`.trim() === '' ? Number.NaN : Number(replicas), 100)
  const files = Object.entries({ ca, cert, key }).flatMap(([name, file]) =>
    file === undefined ? [] : [[name, readFileSync(file)]],
  )
  const tls: Tls = { ...options.tls, ...Object.fromEntries(files) }
  if (Object.keys(tls).length > 0 && address.protocol !== 'rediss:') {
    throw new RangeError('The Redis URL starts with redis://, which has no TLS: write rediss://')
  }
  address.search = ''
  return { address: address.href, durability, replicas: count, tls }
}
