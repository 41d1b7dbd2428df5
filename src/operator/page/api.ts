import type { KeyJson } from '../present.js'

export interface Page {
  readonly now: string
  readonly keys: readonly KeyJson[]
  readonly unreadable: readonly unknown[]
  readonly next: string | null
}

export class ApiError extends Error {
  constructor(
    readonly code: string,
    message: string,
  ) {
    super(message)
  }
}

export const TOKEN = 'unavez-token'

export function get<Reply>(path: string, query: Record<string, string | null | undefined> = {}): Promise<Reply> {
  const given = Object.entries(query).filter((entry): entry is [string, string] => Boolean(entry[1]))
  return call(`${path}?${new URLSearchParams(given)}`, {})
}

export function post<Reply>(path: string, body: object): Promise<Reply> {
  return call(path, { method: 'POST', body: JSON.stringify(body) })
}

async function call<Reply>(path: string, init: RequestInit): Promise<Reply> {
  const headers = { authorization: `Bearer ${sessionStorage.getItem(TOKEN)}`, 'content-type': 'application/json' }
  const response = await fetch(`api/${path}`, { ...init, headers }).catch(() => {
    throw new ApiError('network', 'The console’s server cannot be reached.')
  })
  const reply = await response.json()
  if (!response.ok) throw new ApiError(reply.code, reply.message)
  return reply
}
